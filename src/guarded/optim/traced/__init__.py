"""An optimizer's step as one compiled function, with the clip and the skip inside."""
