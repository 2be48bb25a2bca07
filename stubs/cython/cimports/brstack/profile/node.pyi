class TreeNode:
    parent: int
    label: int
    weight: int
    depth: int
