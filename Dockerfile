# Serves the model store on port 8000. docs/install.md says how to use the image.

FROM python:3.12-bookworm AS build
RUN python -m venv /opt/taut
WORKDIR /source
COPY . .
RUN /opt/taut/bin/pip install --no-cache-dir .

FROM python:3.12-slim-bookworm
RUN useradd --uid 1000 --create-home taut && install --directory --owner taut --group taut /data
COPY --from=build /opt/taut /opt/taut
# The volume holds the store, the Hub's downloads and the repacked GGUF files.
ENV PATH=/opt/taut/bin:$PATH TAUT_HOME=/data HF_HOME=/data/huggingface TAUT_CACHE_DIR=/data/cache
USER 1000
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["taut"]
CMD ["serve", "--host", "0.0.0.0"]
