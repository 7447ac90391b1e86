"""Fault injection with Linux resource limits."""

import resource


def limit_file_size(client):
    """Limit Blender's files to 20,000 bytes with RLIMIT_FSIZE, which causes short writes as a full disk does."""
    process_id = client.eval_script("import os; os.getpid()")
    client.run_script("import signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)")
    resource.prlimit(process_id, resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
