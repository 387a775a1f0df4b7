"""From a public function's arguments to checked records, or to a clear error."""
