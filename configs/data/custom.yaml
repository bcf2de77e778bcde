name: custom
path: null # a file, a folder, a glob, or - for standard input
validation: null # ready-made splits; all of path then trains
test: null
split: [0.9, 0.1]
split_by: contiguous # or document, line, sentence
separator: null # a regular expression that ends a document
shuffle: false # for a list of separate items: deal the units of split_by, or lines, at random
column: null # of a table
delimiter: null # comma, semicolon, tab, bar, any character, or none for one column
header_row: null # from 1; 0 where there is no header
sheet: null # of an Excel workbook
encoding: null
special_tokens: false # read a pretrained tokenizer's markers, such as <|im_end|>, as its tokens
end_token: false # close each document with the model's end token; fine-tuning turns it on
