// The fields of an item are those of `GalleryItem` in gallery.py. Users' text is only ever set as text.
const getElement = id => document.getElementById(id);
const items = [...getElement("items").children].map((script, index) => ({ ...JSON.parse(script.text), index }));
getElement("items").remove();

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const formatCount = count => count.toLocaleString("en");
const timeFormat = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" }); // 2027-01-31 14:05:09
const formatTime = time => timeFormat.format(new Date(time));
