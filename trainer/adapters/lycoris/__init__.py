"""LoKr and LoHa, the two methods of LyCORIS that ComfyUI and the web UIs read."""
