"""Print a graph in few words, for the examples in this folder."""

from torch.fx import GraphModule


def show(title: str, gm: GraphModule) -> None:
    print(f"{title}:\n")
    for node in gm.graph.nodes:
        if node.op == "placeholder":
            print(f"    {node} = input")
        elif node.op == "output":
            print(f"    return {node.args[0]}\n")
        else:
            name = getattr(node.target, "__name__", node.target).partition(".")[0]
            print(f"    {node} = {name}({', '.join(map(str, node.args))})")
