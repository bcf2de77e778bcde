name: wikitext-2-raw
