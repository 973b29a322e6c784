"""Users' tables, texts and chats, as records. docs/data.md says what is understood."""
