kind: char
