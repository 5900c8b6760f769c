"""Files that users supply or keep: tables, archives, VNN-LIB properties and atomic writes."""
