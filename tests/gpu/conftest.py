def pytest_runtest_logreport(report):
    """pytest keeps tracebacks for the end, which a run that is stopped at its deadline never reaches."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
