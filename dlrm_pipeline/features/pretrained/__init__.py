"""--pretrained and --freeze: tables that start from given vectors, and tables that stay as they are."""
