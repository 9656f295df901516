"""Evidence to findings. Nothing here touches a process or a file, and nothing here makes a sentence."""
