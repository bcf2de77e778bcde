name: custom
path: null # a file, a folder, a glob, - for standard input, or a list of sources such as [a,b]
sources: {} # +data.sources.NAME.path=PATH, with a weight and any key below. split=[1,0] only trains
validation: null # ready-made splits; all of path then trains
test: null
split: null # two or three ratios. null is [0.9, 0.1], with at most 1.5 MB held out
split_by: auto # whole documents if there are enough, else passages. Or contiguous, document, line, sentence
separator: null # a regular expression that ends a document
shuffle: false # for a list of separate items: deal the units of split_by, or lines, at random
column: null # of a table
delimiter: null # comma, semicolon, tab, bar, any character, or none for one column
header_row: null # from 1; 0 where there is no header
sheet: null # of an Excel workbook
encoding: null
special_tokens: false # read a pretrained tokenizer's markers, such as <|im_end|>, as its tokens
end_token: false # close each document with the model's end token; fine-tuning turns it on
score_repeats: false # score held-out text that the training text also has
