"""Is this machine ready, and what can these inputs answer?"""
