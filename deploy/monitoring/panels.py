"""The kinds of panel that the dashboards use, on top of Grafana's foundation SDK."""

from collections.abc import Mapping, Sequence
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.builders import dashboard as build
from grafana_foundation_sdk.models import common as common_model
from grafana_foundation_sdk.models import dashboard as model

SOURCE = model.DataSourceRef("prometheus", "${source}")

Queries = Mapping[str, str]
"""Expressions, by legend."""

Steps = Sequence[tuple[float | None, str]]
"""Each color holds from its value upwards."""

PLAIN: Steps = [(None, "blue")]
SCORE: Steps = [(None, "red"), (0.7, "orange"), (0.85, "green")]
DISK: Steps = [(None, "red"), (5e9, "orange"), (20e9, "green")]
BUDGET: Steps = [(None, "green"), (0.9, "orange")]

RUN_STATES = {
    "waiting": "orange",
    "training": "green",
    "scoring": "green",
    "finished": "blue",
    "stopped": "text",
    "failed": "red",
}
SITE_STATES = {"absent": "red", "declined": "orange", "preparing": "yellow", "ready": "green"}
VERDICTS = {"found": "red", "inconclusive": "orange", "not found": "green"}


def build_panel(
    kind: Any, title: str, description: str, queries: Queries, unit: str, width: int, *, is_instant: bool
) -> Any:
    builder = (
        kind.Panel().title(title).description(description).datasource(SOURCE).unit(unit).span(width).height(7)
    )
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        query = (
            prometheus.Dataquery().ref_id(letter).expr(expression).legend_format(legend).datasource(SOURCE)
        )
        builder.with_target(query.instant() if is_instant else query.range())
    return builder


def apply_thresholds(builder: Any, steps: Steps) -> Any:
    thresholds = build.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE)
    builder.thresholds(thresholds.steps([model.Threshold(value, color) for value, color in steps]))
    return builder.color_scheme(build.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))


def build_last_value_reducer() -> Any:
    return common.ReduceDataOptions().calcs(["lastNotNull"]).values(False)


def build_stat(
    title: str, description: str, queries: Queries, unit: str = "none", steps: Steps = PLAIN, width: int = 4
) -> Any:
    builder = apply_thresholds(
        build_panel(stat, title, description, queries, unit, width, is_instant=True), steps
    ).height(4)
    has_names = any("{{" in legend for legend in queries) or len(queries) > 1
    builder.text_mode(
        common_model.BigValueTextMode.VALUE_AND_NAME if has_names else common_model.BigValueTextMode.VALUE
    )
    return (
        builder.reduce_options(build_last_value_reducer())
        .graph_mode(common_model.BigValueGraphMode.NONE)
        .no_value("–")
    )


def build_bars(
    title: str, description: str, queries: Queries, unit: str = "none", steps: Steps = PLAIN, width: int = 8
) -> Any:
    builder = apply_thresholds(
        build_panel(bargauge, title, description, queries, unit, width, is_instant=True), steps
    ).min(0)
    builder.orientation(common_model.VizOrientation.HORIZONTAL).display_mode(
        common_model.BarGaugeDisplayMode.BASIC
    )
    if unit == "percentunit":
        builder.max(1)
    # A lone bar is otherwise drawn without its name.
    (legend,) = queries
    name = legend.replace("{{", "${__field.labels.").replace("}}", "}")
    return builder.reduce_options(build_last_value_reducer()).display_name(name).no_value("–")


def build_time_series(
    title: str, description: str, queries: Queries, unit: str = "none", width: int = 8
) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(common_model.LegendPlacement.BOTTOM)
    builder = (
        build_panel(timeseries, title, description, queries, unit, width, is_instant=False)
        .min(0)
        .line_width(2)
    )
    builder.color_scheme(build.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))
    return builder.legend(legend.display_mode(common_model.LegendDisplayMode.LIST))


def encode_state_set(series: str, label: str, states: Mapping[str, str], by: str = "") -> str:
    """Encode a state set as one number, which `map_state_names` maps back to a name and a color."""
    cases = [f'{number} * ({series}{label}="{state}"}} == 1)' for number, state in enumerate(states, 1)]
    return f"max by ({by}) ({' or '.join(cases)})"


def map_state_names(builder: Any, states: Mapping[str, str]) -> Any:
    mappings = {
        str(index + 1): model.ValueMappingResult(state, color, index=index)
        for index, (state, color) in enumerate(states.items())
    }
    return builder.mappings([model.ValueMap(mappings)])


def build_site_state_timeline(series: str, width: int) -> Any:
    description = (
        "A site that declines is connected, and has not approved the study or cannot take part in it."
    )
    queries = {"{{site}}": encode_state_set(series, "state", SITE_STATES, "site")}
    builder = build_panel(
        statetimeline, "Connection", description, queries, "none", width, is_instant=False
    ).merge_values(True)
    builder.color_scheme(build.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
    return map_state_names(
        builder.show_value(common_model.VisibilityMode.AUTO).row_height(0.8).fill_opacity(70), SITE_STATES
    )


def build_alert_list(matchers: str, width: int) -> Any:
    firing = (
        f'max by (alertname, site, class) (ALERTS{{alertstate="firing", alertname=~"Crossmix.*"{matchers}}})'
    )
    placeholder = 'label_replace(vector(0), "alertname", "None", "", "")'
    queries = {"{{alertname}} {{site}} {{class}}": f"{firing} or ({placeholder} unless on () {firing})"}
    builder = build_stat(
        "Alerts", "The alerts that are firing.", queries, "none", [(None, "green"), (1, "red")], width
    )
    return builder.text_mode(common_model.BigValueTextMode.NAME)


def query_each(metric: str, by: str = "site") -> str:
    """`max`, since one Prometheus may scrape a site's metrics from both the site and the coordinator."""
    return f"max by ({by}) ({metric})"


def query_rate(metric: str, by: str = "site") -> str:
    return query_each(f"rate({metric}[$__rate_interval])", by)


def build_dashboard(name: str, rows: Mapping[str, Sequence[Any]], *variables: Any) -> Any:
    builder = build.Dashboard(f"crossmix {name}").uid(f"crossmix-{name}").tags(["crossmix"]).readonly()
    builder.refresh("10s").time("now-1h", "now").tooltip(model.DashboardCursorSync.CROSSHAIR)
    builder.link(build.DashboardLink("crossmix").type(model.DashboardLinkType.DASHBOARDS).tags(["crossmix"]))
    for variable in (build.DatasourceVariable("source").label("Source").type("prometheus"), *variables):
        builder.with_variable(variable)
    panel_ids = iter(range(1, 1000))
    for title, panels in rows.items():
        builder.with_row(build.Row(title).id(next(panel_ids)))
        for panel in panels:
            builder.with_panel(panel.id(next(panel_ids)))
    return builder.build()
