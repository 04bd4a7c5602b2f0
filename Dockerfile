FROM python:3.11-slim

# gcc builds the CPU kernels when a worker starts, and bubblewrap makes sandboxes.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev bubblewrap && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY pipeline pipeline
COPY workers workers
RUN pip install --no-cache-dir --constraint constraints.txt '.[s3]' openai

RUN useradd --create-home rollstream && install -d -o rollstream /models /weights
USER rollstream
WORKDIR /home/rollstream
ENV HF_HOME=/models
ENTRYPOINT ["rollstream"]
