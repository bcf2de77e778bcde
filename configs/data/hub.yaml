name: hub
dataset: null # OWNER/NAME, or a local folder
configuration: null
revision: null
column: null
split: [0.9, 0.1] # only for a data set with no validation split
split_by: contiguous
separator: null
shuffle: false
special_tokens: false # read a pretrained tokenizer's markers, such as <|im_end|>, as its tokens
end_token: false # close each document with the model's end token; fine-tuning turns it on
