"""What a healthy step leaves behind: records, their readings, and the inputs for a replay."""
