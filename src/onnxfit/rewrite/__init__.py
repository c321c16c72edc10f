"""What every optimizer is made from: selections, the editor that applies them, and the driver."""
