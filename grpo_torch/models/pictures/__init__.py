"""Images and videos. A **picture** is one entry of their inputs: an image, a tile of one, or a video.

The model puts its features in place of **placeholder** ids, in order. A **stray** is such an id that the policy
sampled.
"""
