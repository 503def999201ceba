import pytest
from starlette.exceptions import HTTPException

from service.api.admission import AdmissionController, Reservation


def test_tiles_count_against_upload_memory():
    controller = AdmissionController(max_queue=256, max_upload=1)
    first, second = Reservation(controller), Reservation(controller)
    tile_bytes = controller.max_bytes // 8
    assert first.acquire_tiles(image_count=3, tile_count=5, tile_bytes=tile_bytes) == 1
    with pytest.raises(HTTPException, match="503"):
        second.acquire_tiles(1, 5, tile_bytes)
    with pytest.raises(HTTPException, match=r"422.*at most 8"):
        second.acquire_tiles(1, 10, tile_bytes)
    first.release()
    second.release()
    assert (controller.available_permits, controller.available_bytes) == (256, controller.max_bytes)
