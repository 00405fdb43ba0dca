// Draws every device of `cluster`, coloured by its index on the mesh axis that is chosen.
const map = document.getElementById("map"), axis = document.getElementById("axis");
const nodes = cluster.devices / cluster.node, racks = Math.ceil(nodes / cluster.rack);
const size = name => cluster.axes[name].reduce((total, digit) => total * digit[1], 1);
const place = (device, name) =>
  cluster.axes[name].reduceRight((total, [stride, size]) => total * size + Math.floor(device / stride) % size, 0);
let corners = [], cell = 0;

function draw() {
  // A node is a row of devices, and a rack a framed block of nodes.
  const width = map.parentElement.clientWidth - 8;
  cell = Math.max(2, Math.min(22, Math.floor(Math.sqrt(width * 420 / cluster.devices))));
  const across = Math.min(Math.ceil(cluster.rack / 16), Math.max(1, Math.floor(width / ((cluster.node + 1) * cell))));
  const box = [across * (cluster.node + 1) * cell + 4, Math.ceil(cluster.rack / across) * (cell + 1) + cell + 4];
  const perLine = Math.min(racks, Math.max(1, Math.floor(width / box[0])));
  map.width = perLine * box[0];
  map.height = Math.ceil(racks / perLine) * box[1];
  const pen = map.getContext("2d");
  pen.strokeStyle = "#8c959f";
  corners = [];
  for (let device = 0; device < cluster.devices; device++) {
    const node = Math.floor(device / cluster.node), rack = Math.floor(node / cluster.rack), slot = node % cluster.rack;
    const left = rack % perLine * box[0], top = Math.floor(rack / perLine) * box[1];
    if (device % (cluster.node * cluster.rack) == 0) pen.strokeRect(left + .5, top + .5, box[0] - 4, box[1] - 4);
    const x = left + cell / 2 + (slot % across * (cluster.node + 1) + device % cluster.node) * cell;
    const y = top + cell / 2 + Math.floor(slot / across) * (cell + 1);
    pen.fillStyle = "hsl(" + (210 + (axis.value ? 320 * place(device, axis.value) / size(axis.value) : 0)) + " 65% 48%)";
    pen.fillRect(Math.round(x), Math.round(y), cell - (cell > 3), cell - (cell > 3));
    corners.push([x, y]);
  }
}

map.onpointermove = event => {
  const inside = (at, start) => at >= start && at < start + cell;
  const device = corners.findIndex(([x, y]) => inside(event.offsetX, x) && inside(event.offsetY, y));
  if (device < 0) return;
  const node = Math.floor(device / cluster.node);
  const where = ["device " + device, cluster.labels[0] + " " + node, cluster.labels[1] + " " + Math.floor(node / cluster.rack)];
  const places = Object.keys(cluster.axes).map(name => name + " " + place(device, name));
  document.getElementById("under").textContent = [...where, ...places].join(", ");
};
for (const name in cluster.axes) axis.add(new Option(name + " (" + size(name) + ")", name));
axis.onchange = window.onresize = draw;
draw();
