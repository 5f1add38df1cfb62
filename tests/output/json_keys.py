"""The keys of each record of the JSON, by the name of the field that holds it. Each is a promise."""

KEYS = {
    "report": "baseline baseline_models command errors findings function graphs machine methods models schema"
    " skipped trace version",
    "machine": "build chip coremltools device free_bytes has_ane low_power macos memory_bytes on_battery os python"
    " rosetta system throttled virtual",
    "trace": "path template",
    "bisection": "compute_units detail doubt fixed_shapes longest_clean op_numbers ops outcome shortest_failing"
    " steps symptom",
    "models": "format machine name size_bytes version",
    "failures": "compute_units kind message printed stage worked_at_second_try",
    "methods": "model name steps",
    "steps": "graph kind name",
    "graphs": "app_compute_units bisection check_failed compile_failure compile_specs compute_units converter defect"
    " export_route extracted failures figures function inputs internal kind label largest_refusals leaders"
    " made_up_inputs method model multifunction no_plan ops opset outputs part patterns plan_ms power"
    " prediction_failed recorded_from risks size_bytes size_inference source strided_large_kernels"
    " switch_ms timed_inputs timed_out timings uncompared_outputs unreadable unsized_ops weights",
    "ops": "ane_supported backend cost depends_on detail device dtype edge estimates_ms extent flops forecast"
    " forecast_cost further_origins further_rules in_module module needs_chip operator origin output"
    " reason reason_source rule shape type",
    "inputs": "dtype enumerated kind name optional ranges shape",
    "timings": "agrees_with_gpu clock compute_units error load_ms loads_ms max_ms median_ms min_ms output_error"
    " has_nan largest_output output_reference outputs runs_ms spread_ms",
    "power": "busy_mw compute_units error idle_mw",
    "risks": "detail dtype name op_count place",
    "largest_refusals": "detail dtype name op_count place",
    "findings": "causes changes close_calls comparisons gates needs_attention notes power precision_risks"
    " recommendation suspects unchecked verdict warnings",
    "causes": "cost_share costliest depends_on fix flops_share forecast_moved graph graph_count kind loss_ms name"
    " negligible op_count origin reasons route_ms source weight",
    "unchecked": "detail graph name",
    "precision_risks": "detail fix graph name",
    "suspects": "detail fix graph name",
    "comparisons": "fastest label recommendation recommended speedup_over_all timings verdicts",
    "changes": "came fixed lines new out_of_sight output_error remaining went",
    "gates": "detail flag outcome",
}
KEYS["costliest"] = KEYS["ops"]
KEYS["bisection steps"] = "detail last_op output_error result"
