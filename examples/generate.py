"""Streams a model's answer from Python: python examples/generate.py MODEL PROMPT"""

import sys

import lahar

MAX_TOKENS = 32

source, question = sys.argv[1:]
model = lahar.Model(source)
tokenizer = model.tokenizer
prompt = tokenizer.encode_chat([{"role": "user", "content": question}])

with lahar.local_cluster() as address, lahar.connect(address) as client:
    program = client.load(model.graph, weights=model.weights, context=len(prompt) + MAX_TOKENS)
    text = tokenizer.stream()
    for token in program.generate(prompt, max_tokens=MAX_TOKENS, stop_tokens=tokenizer.stop_tokens):
        print(text.push(token), end="", flush=True)
    print(text.flush())
