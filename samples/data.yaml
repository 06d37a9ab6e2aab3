# Generated scenes and generated labels, from scripts/make_demo.py. The demo model was trained on others.
val: images
names: [circle, square, triangle, star]
