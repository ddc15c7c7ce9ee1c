"""What a run reports: the metrics file, TensorBoard, the learning curve and progress."""
