"""A user's own family, in one file outside the package. It gives Idefics3 an image budget of one tile or all tiles."""

from vlm_finetune import Family


class OneTile(Family):
    mixes_image_and_text_rows = True

    def apply_image_budget(self, processor, max_tokens):
        images = processor.image_processor
        side = images.size["longest_edge"] // images.max_image_size["longest_edge"]
        most_tokens = (side * side + 1) * processor.image_seq_len  # a grid of tiles, and an overview
        if most_tokens > max_tokens:
            images.do_image_splitting = False
