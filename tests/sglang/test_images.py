from tests.support.image_runs import ImageRuns


class TestImages(ImageRuns):
    pass
