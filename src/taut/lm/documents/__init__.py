"""Read and tokenize the text that users give for calibration or evaluation."""
