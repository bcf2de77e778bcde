name: custom
path: null # a file, a folder, a glob, or - for standard input
validation: null # ready-made splits; all of path then trains
test: null
split: [0.9, 0.1]
split_by: contiguous # or document, line, sentence
separator: null # a regular expression that ends a document
column: null # of a table
encoding: null
