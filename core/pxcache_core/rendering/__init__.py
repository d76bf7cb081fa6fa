# forwards
