"""Turns a user's files into batches.

A row passes through `sources/` (read files), `layouts/` (make rows), `media/` (decode images and videos), `encoding/`
(make tokens and labels) and `index/` (scan once). The modules beside these folders split, sample and collate the rows.
"""
