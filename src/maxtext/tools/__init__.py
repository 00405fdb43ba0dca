"""The code behind the commands other than train. Each command's module only reads its arguments."""
