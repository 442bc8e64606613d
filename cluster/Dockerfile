# From the root of the checkout:  docker build -f cluster/Dockerfile -t earsift .
FROM python:3.14-slim

COPY pyproject.toml constraints.txt README.md /src/
COPY pipeline /src/pipeline
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[s3]" \
    && useradd --uid 1000 --create-home earsift \
    && install -d -o earsift /etc/earsift/tls
COPY cluster/node.sh /usr/local/bin/node.sh

USER 1000
WORKDIR /home/earsift
ENV EARSIFT_TLS=/etc/earsift/tls
ENTRYPOINT ["sh", "/usr/local/bin/node.sh"]
