"""What Branchwise stores, and how each format is read and upgraded. Nothing here imports torch."""
