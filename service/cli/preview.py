"""The preview window of `yolod detect --show`."""

from PIL import Image

from model.errors import YolodError
from model.types import ImageArray


class PreviewWindow:
    """Shows frames through Tk, since the server's build of OpenCV has no windows."""

    def __init__(self) -> None:
        try:
            import tkinter
        except ImportError:
            raise YolodError("--show needs Python's Tk module (Debian: python3-tk)") from None
        try:
            self._root = tkinter.Tk()
        except tkinter.TclError as error:
            raise YolodError(f"--show cannot open a window: {error}") from None
        self.is_open = True
        self._root.title("yolod")
        self._root.protocol("WM_DELETE_WINDOW", self._close)
        for key in ("<Escape>", "q", "Q"):
            self._root.bind(key, self._close)
        self._label = tkinter.Label(self._root, borderwidth=0)
        self._label.pack()

    def update(self, frame: ImageArray | None) -> None:
        """Show `frame`, if any, and handle the pending events."""
        if frame is not None:
            self._set_image(frame)
        self._root.update()

    def _set_image(self, frame: ImageArray) -> None:
        from PIL import ImageTk

        image = Image.fromarray(frame)
        image.thumbnail((self._root.winfo_screenwidth(), self._root.winfo_screenheight() - 100))
        self._tk_image = ImageTk.PhotoImage(image)  # Tk keeps no reference of its own
        self._label.configure(image=self._tk_image)

    def wait_until_closed(self) -> None:
        if self.is_open:
            self._root.mainloop()

    def _close(self, *_: object) -> None:
        self.is_open = False
        self._root.quit()
