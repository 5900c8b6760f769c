"""What compiled code shares: the one decorator, threads and SIMD values."""
