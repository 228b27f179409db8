"""Files that hold many images: tar and zip archives, WebDataset shards and Parquet."""
