from oneflow_face.bench.timing import peak_host_bytes as peak_host_bytes
