"""The worker process: the only home of torch, transformers, peft and llama_cpp."""
