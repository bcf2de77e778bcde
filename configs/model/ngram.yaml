_target_: heldout.models.ngram.NgramModel
order: 5
smoothing: kneser-ney # or add-k, mle
k: 1.0 # for add-k
max_tokens: null # count only so many training tokens: a sample, or the last of a contiguous text
