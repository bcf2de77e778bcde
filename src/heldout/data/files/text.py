# MOVED
# ruff: noqa
from heldout.data.reading.text import CHUNK_SIZE as CHUNK_SIZE
from heldout.data.reading.text import normalise as normalise
from heldout.data.reading.text import read_characters as read_characters
from heldout.data.reading.text import read_chunks as read_chunks
from heldout.data.reading.text import read_verbatim as read_verbatim
from heldout.data.reading.text import require_record_fits as require_record_fits
