"""Putting words into a model's mouth. It imports no torch, since a server runs it too."""


def speaking(generator, reply_to):
    """Make a model with a byte-level tokenizer spell `reply_to(prompt)`, as far as it may."""
    tokenizer = generator.tokenization.tokenizer
    spellings = [generator.logprobs.bytes_of(id) for id in range(tokenizer.get_vocab_size())]

    def prefer(logits, ids, prompt):
        script = reply_to(tokenizer.decode(ids[:prompt], skip_special_tokens=False)).encode()
        written = b"".join(spellings[id] for id in ids[prompt:] if id < len(spellings))
        if script.startswith(written):
            for id, spelling in enumerate(spellings):
                if script.startswith(spelling, len(written)):
                    logits[id] += 1000 + 100 * len(spelling)
            logits[generator.end_ids[0]] += 1000 * (script == written)

    generator.settings.biases[:] = [prefer]
