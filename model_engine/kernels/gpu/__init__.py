"""The `triton` back end. Under TRITON_INTERPRET=1 it runs on a CPU, slowly, in float32 and float16."""
