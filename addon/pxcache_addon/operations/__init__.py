"""What an operator of a shared proxy needs: health, metrics, traces and a graceful stop."""
