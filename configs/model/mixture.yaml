_target_: heldout.models.mixture.MixtureModel
nets: auto # or a list, such as [lstm,lstm,transformer]
order: auto # of the n-gram
net: {} # settings for the nets, as in +model.net.width=128
