"""Users' files to token shards. `dataset.prepare` is the way in. No torch in this package.

A row goes through these in turn:

    sources     finds the files: on this disk, behind a URL, or on the Hub
    readers     yields each file's rows, whatever its format
    windows     hands the rows to the task, a thousand at a time and on all cores
    layouts     says what a row holds: a conversation, a pair, a labelled text, or plain text
    chat        renders a conversation, and finds the replies in its text
    examples    tokenises the text, and marks the tokens that are trained; `prompts` leaves the answer out
    cache       keeps the examples as `shards`; `stream` takes its place under --data.stream
    splits      holds out the validation and test rows
    mixture     says which of the `rows` is drawn when, under --data.weights; `mixed_stream` does so for a stream
"""
