"""The names behind `--names coco`."""

# In the order of COCO's category ids from 1 to 90. The ten that it never labelled have a dash.
_CATEGORIES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,-,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,-,backpack,umbrella,-,-,handbag,"
    "tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,-,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,-,dining table,-,-,toilet,-,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,-,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)

_ALL = list(enumerate(_CATEGORIES.split(","), 1))

# By the number of classes: YOLOs leave out the unused ids, SSD and EfficientDet keep them.
COCO = {
    80: tuple(name for _, name in _ALL if name != "-"),
    90: tuple(f"unused{number}" if name == "-" else name for number, name in _ALL),
}
