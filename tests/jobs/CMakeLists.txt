kimid_tests(jobs USES kimid_jobs)
