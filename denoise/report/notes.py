"""Generate the warnings and advice that accompany a report's figures."""

from collections.abc import Iterator, Sequence

from denoise.core.axes import BANDS, DEPTH, TIME
from denoise.core.channels import split_channel_groups
from denoise.core.image import Image
from denoise.core.options import Options
from denoise.methods import METHODS
from denoise.noise.model import HIGH_UNCERTAINTY, MAX_NOISE_RATIO, MIN_NOISE_RATIO, NoiseModel
from denoise.pipeline.analysis import AnalyzedImage
from denoise.pipeline.statistics import GroupStatistics, list_joint_axes, sum_invalid_counts
from denoise.report.model import NoiseSource, NoiseSummary
from denoise.report.text import format_number

MIN_OUTLIER_FRACTION = 2e-5  # of all samples, above which outliers are significant
AXIS_NAMES = {TIME: "time (T)", DEPTH: "depth (Z)", BANDS: "bands (E)"}


def describe_noise_mismatch(summary: NoiseSummary, *, is_file: bool = False) -> str | None:
    """Return a warning if the stated noise differs greatly from the measured noise, else None."""
    if (
        summary.measured_model is None
        or not summary.std
        or MIN_NOISE_RATIO <= (ratio := summary.measured_over_stated or 0) <= MAX_NOISE_RATIO
    ):
        return None
    prefix = f"{summary.name or 'the image'} has much"
    comparison = (
        f"noise than stated (about {format_number(ratio * summary.std)}, "
        f"not {format_number(summary.std)})"
    )
    curve = summary.model.terms
    if ratio > 1:
        advice = f"more {comparison}; noise is in the image's own units, and measured if not given"
    elif curve and curve.gain and not curve.offset and summary.intensity_range[0] > 0:
        advice = f"less {comparison}; if its values include a bias, give that as `offset`"
    else:
        advice = f"less {comparison}; noise is in the image's own units"
        advice += ", and `add_noise=True` adds it to a clean file" * is_file
    return f"{prefix} {advice}"


def get_contradicting_model(summary: NoiseSummary) -> NoiseModel | None:
    """Return the measured noise if its level or its structure contradicts the stated noise."""
    measured = summary.measured_model
    has_other_structure = (
        measured and summary.model.is_white_and_uniform and not measured.is_white_and_uniform
    )
    return measured if has_other_structure or describe_noise_mismatch(summary) else None


def has_outliers(statistics: Sequence[GroupStatistics]) -> bool:
    """Return whether isolated outliers exceed `MIN_OUTLIER_FRACTION` of the samples."""
    sample_count = sum(group.frame_sample_count * len(group.frame_counts) for group in statistics)
    counts = sum_invalid_counts(statistics)
    return counts.outliers + counts.isolated > MIN_OUTLIER_FRACTION * sample_count


def generate_noise_notes(analysis: AnalyzedImage, source: NoiseSource) -> Iterator[str]:
    """Yield a note for each noise model that is zero, uncertain or made for another shape."""
    groups = split_channel_groups(analysis.source)
    for index, (group, noise) in enumerate(zip(groups, analysis.noise_models, strict=True)):
        name = group.name or "the image"
        # A series measures the noise of each window, and removes all of it.
        is_uncertain = (noise.uncertainty or 0) > HIGH_UNCERTAINTY and index not in analysis.series
        if source == "measured" and noise.is_zero:
            yield f"no noise was found, so none was removed from {name}; `sigma` states one"
        elif source == "measured" and is_uncertain:
            yield (
                f"the texture of {name} is hard to distinguish from noise, so less was removed; "
                "`noise_region`, `strength=2` or `sigma` removes more"
            )
        if source == "stated" and not noise.has_repeated_pixels:
            yield from _generate_shape_notes(group, noise)


def generate_noise_map_notes(analysis: AnalyzedImage) -> Iterator[str]:
    """Yield a note if the image's own noise map was used."""
    if noise_map := analysis.source.noise_map:
        is_measured = any(noise.uncertainty is not None for noise in analysis.noise_models)
        clause = ", with a measured level and correlation" * is_measured
        yield f"{noise_map.name} is the noise map of {analysis.source.name or 'the image'}{clause}"


def _generate_shape_notes(group: Image, noise: NoiseModel) -> Iterator[str]:
    matched = noise.match_shape(group.plane_count, group.plane_shape[:2])
    if noise.scale_map is not None and matched.scale_map is None:
        height, width = noise.scale_map.size
        yield (
            f"`noise` varies across a frame of {width}×{height}, which this image is not, "
            "so its typical level was used everywhere"
        )
    if noise.frame_factors is not None and matched.frame_factors is None:
        yield (
            f"`noise` varies over {len(noise.frame_factors)} frames but this image has "
            f"{group.plane_count}, so its typical level was used for every frame"
        )


def generate_run_notes(
    analyses: Sequence[AnalyzedImage], statistics: Sequence[GroupStatistics], options: Options
) -> Iterator[str]:
    """Yield notes on invalid pixels, outliers, ineffective options and joint denoising."""
    groups = [group for analysis in analyses for group in analysis.groups]
    yield from _generate_pixel_notes(statistics, options)
    yield from generate_option_notes(groups, options)
    if any(analysis.source.has_independent_colors for analysis in analyses):
        yield "the colours share little detail, so they were denoised apart; S in `axes` joins them"
    if any(group.mosaic for group in groups):
        mode = "as one image" if options.method == "patch" else "site by site"
        yield f"a colour mosaic: it was denoised {mode}"
    frame_count = max(group.plane_count for group in groups)
    if series := next((group.series for group in statistics if group.series), None):
        bias_clause = ", and its Rician bias was removed" if series.is_magnitude else ""
        yield (
            f"a series: it was projected along its {series.frame_indices.shape[1]} repeats"
            f"{bias_clause}; `frames='joint'` denoises it as a movie"
        )
    elif joint_axes := list_joint_axes(statistics):
        axis_names = " and ".join(
            dict.fromkeys(AXIS_NAMES.get(letter, "its pages") for letter in joint_axes)
        )
        yield (
            f"denoised jointly along {axis_names}; `frames='independent'` denoises each frame alone"
        )
    elif frame_count > 1 and options.frames != "independent":
        reason = (
            "they appear unrelated or duplicated"
            if METHODS[options.method].supports_joint
            else "only patch supports joint denoising"
        )
        if any(group.fitted_denoiser for group in statistics):
            yield f"{frame_count} frames were denoised independently, since {reason}"


def _format_outlier_count(count: int) -> str:
    return "1 outlier was" if count == 1 else f"{count:,} outliers were"


def _generate_pixel_notes(statistics: Sequence[GroupStatistics], options: Options) -> Iterator[str]:
    invalid_count, isolated_count, outlier_count = sum_invalid_counts(statistics)
    repaired_count = isolated_count if options.hot_pixels else 0
    if unchanged_count := invalid_count - repaired_count:
        yield f"{unchanged_count:,} saturated, dead or fill samples were left unchanged"
    if options.hot_pixels:
        yield f"{_format_outlier_count(outlier_count + repaired_count)} repaired"
    elif has_outliers(statistics):
        prefix = f"{_format_outlier_count(outlier_count)} left unchanged; " if outlier_count else ""
        yield f"{prefix}`hot_pixels=True` repairs isolated outliers"
    elif outlier_count:
        yield f"{_format_outlier_count(outlier_count)} left unchanged"


def generate_option_notes(groups: Sequence[Image], options: Options) -> Iterator[str]:
    """Yield a note for each option that has no effect on `groups`."""
    if not options.strength and not options.hot_pixels:
        yield "`strength=0` changes nothing; `luma=0` removes colour noise alone"
    if options.effort != Options.effort and not METHODS[options.method].supports_effort:
        yield f"`effort` has no effect on {options.method}"
    is_gray = all(group.plane_shape[2] == 1 and not group.is_chroma for group in groups)
    if is_gray and not options.luma:
        yield "`luma=0` changes nothing, since the image is not in colour"
    if is_gray and options.chroma != 1:
        yield "`chroma` has no effect, since the image is not in colour"
    if options.frames != "auto" and all(group.plane_count == 1 for group in groups):
        yield "`frames` has no effect, since there is one frame and no other file of its shape"
