"""Video, through PyAV. Frames are streamed; audio, subtitles and timestamps are copied."""

from denoise.io.adapter import FormatAdapter
from denoise.io.formats.video.native import NativeVideo
from denoise.io.formats.video.reader import read_file
from denoise.io.formats.video.writer import write_file

ADAPTER = FormatAdapter[NativeVideo](read_file=read_file, write_file=write_file)
