kind: cosine # half a cosine wave, from the peak at the first step to zero at the last
