name: hub
dataset: null # OWNER/NAME, or a local folder
configuration: null
revision: null
column: null
split: null # only for a data set with no validation split; as in custom.yaml
split_by: auto
separator: null
shuffle: false
special_tokens: false # read a pretrained tokenizer's markers, such as <|im_end|>, as its tokens
end_token: false # close each document with the model's end token; fine-tuning turns it on
score_repeats: false # score held-out text that the training text also has
