class TreeNode:
    weight: int
    samples: int
    parent: int
    label: int
    depth: int
    next: int
